"""Making the models of transformers train with pathsum."""
