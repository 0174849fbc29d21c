"""spark-submit entry point. It takes the arguments of `popbias backfill`."""

import sys

from popbias_spark.cli import main

if __name__ == "__main__":
    main(["backfill", *sys.argv[1:]])
