from pycudnn.cli import main

main()
