from evofit.cli import main

main()
