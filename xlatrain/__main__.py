import sys

from xlatrain.cli import main

sys.exit(main())
