from edgeuq.cli import main

main()
