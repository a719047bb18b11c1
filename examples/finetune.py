"""Fine-tune a pretrained CTC, RNN-T or TDT model on a folder of audio files, each with a .txt of its name.

python examples/finetune.py examples -o tuned --model nvidia/parakeet-tdt-0.6b-v3
"""

import argparse
from pathlib import Path

import torch
import transformers

import pathsum
from pathsum.speech import read_audio

AUDIO_ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".m4a")
TRANSDUCERS = {"parakeet_rnnt": transformers.ParakeetForRNNT, "parakeet_tdt": transformers.ParakeetForTDT}


def read_pairs(folder):
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in AUDIO_ENDINGS)
    if not paths:
        raise SystemExit(f"{folder}: holds no audio files")
    return [(path, " ".join(path.with_suffix(".txt").read_text("utf-8-sig").split())) for path in paths]


def tokenize(tokenizer, path, text):
    """A character that the model lacks would teach it to say <unk>, so try the other letter cases, and then stop."""
    for form in (text, text.lower(), text.upper()):
        if tokenizer.unk_token_id not in (labels := tokenizer.encode(form, add_special_tokens=False)):
            return labels
    raise SystemExit(f"{path.with_suffix('.txt')}: has characters that the model lacks: write it as the model would")


def collate(examples, extractor, config):
    rate, blank = extractor.sampling_rate, getattr(config, "blank_token_id", config.pad_token_id)
    batch = extractor(
        [read_audio(path, rate) for path, _ in examples], sampling_rate=rate, padding=True, return_tensors="pt"
    )
    padding = {"parakeet_rnnt": blank, "parakeet_tdt": config.pad_token_id}.get(config.model_type, -100)
    rows = [torch.tensor(labels, dtype=torch.long) for _, labels in examples]
    batch["labels"] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
    if config.model_type in TRANSDUCERS:
        batch["decoder_input_ids"] = torch.nn.functional.pad(batch["labels"], (1, 0), value=blank)
    return batch


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder for the model")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    options = parser.parse_args(words)
    if options.output.exists():
        parser.error(f"{options.output}: exists already")

    processor = transformers.AutoProcessor.from_pretrained(options.model)
    examples = [(path, tokenize(processor.tokenizer, path, text)) for path, text in read_pairs(options.folder)]
    config = transformers.AutoConfig.from_pretrained(options.model)
    loader = TRANSDUCERS.get(config.model_type, transformers.AutoModelForCTC)
    model = pathsum.patch(loader.from_pretrained(options.model, dtype=torch.float32, use_kernels=False))

    arguments = transformers.TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
        save_strategy="no",
        logging_strategy="epoch",
        remove_unused_columns=False,
    )
    trainer = transformers.Trainer(
        model, arguments, lambda some: collate(some, processor.feature_extractor, config), examples
    )
    trainer.train()
    model.save_pretrained(options.output)
    processor.save_pretrained(options.output)


if __name__ == "__main__":
    main()
