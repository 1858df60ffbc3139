from jqsim.cli import main

main()
