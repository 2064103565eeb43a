from sv_backend.cli.main import main

main()
