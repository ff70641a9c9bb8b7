from stagestorm.cli import main

main()
