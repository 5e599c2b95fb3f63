from coopmat.cli import main

main()
