import sys

from pathsum.cli import main

sys.exit(main())
