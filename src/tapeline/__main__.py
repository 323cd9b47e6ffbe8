from tapeline.cli.main import main

main()
