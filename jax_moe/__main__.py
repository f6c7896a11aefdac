import sys

from jax_moe.cli import main

sys.exit(main())
