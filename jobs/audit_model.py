"""spark-submit entry point. It takes the arguments of `popbias audit-model`."""

import sys

from popbias_spark.cli import main

if __name__ == "__main__":
    main(["audit-model", *sys.argv[1:]])
