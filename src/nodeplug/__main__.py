from nodeplug.cli.main import main

main(prog_name="nodeplug")
