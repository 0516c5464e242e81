from mitmcodex.cli.main import main

main(prog_name="mitmcodex")
