from moescope.cli.main import main

main()
