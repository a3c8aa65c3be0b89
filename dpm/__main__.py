from dpm._cli.commands import main

main()
