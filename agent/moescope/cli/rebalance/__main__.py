from moescope.cli.rebalance import main

main()
