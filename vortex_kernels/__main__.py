import sys

from vortex_kernels.cli import main

sys.exit(main())
