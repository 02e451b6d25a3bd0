from lapgan_fast_cli import main

main()
