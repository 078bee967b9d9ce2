from hookctl.cli.launch import main

main()
