from lrd.ctl.main import main

main(prog_name="lrctl")
