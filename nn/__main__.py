from nn.shell import main

main()
