import sys

from sparsegpu.cli import main

sys.exit(main())
