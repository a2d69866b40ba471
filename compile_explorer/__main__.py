from compile_explorer.cli.main import main

main()
