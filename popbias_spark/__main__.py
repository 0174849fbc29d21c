from popbias_spark.cli import main

main()
