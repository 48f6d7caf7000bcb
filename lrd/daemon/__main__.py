from lrd.daemon.main import main

main(prog_name="lrd")
