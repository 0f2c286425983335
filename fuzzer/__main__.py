from fuzzer.cli.main import main

main()
