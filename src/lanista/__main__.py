from lanista.cli.app import main

main()
