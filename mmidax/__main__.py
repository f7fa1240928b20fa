import sys

from mmidax.cli import main

sys.exit(main())
