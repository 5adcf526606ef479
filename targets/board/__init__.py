"""Integer networks on microcontrollers. `docs/boards.md` is the manual.

`program` packs a network into an array of words, which the C in `runtime/` steps. `library` exports the two as a C
library. `image` builds them into firmware, with the serial link from `firmware/` and a port from `ports/`.
`native` is the target `c`, and `qemu` runs the firmware on an emulated board.
"""
