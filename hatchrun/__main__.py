from hatchrun.cli import main

main()
