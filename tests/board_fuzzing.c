/* A port of the firmware to this machine, whose serial line is a fuzzer's input. board_fuzzing.py builds it.
 *
 * The input is a series of records: a byte, a 16-bit length, and that many bytes. If the first byte is 0, the bytes go
 * on the line as they are. Otherwise it is a frame's kind, and they are its payload. That frame gets the right session,
 * number and CRC, so that a fuzzer reaches the commands.
 */
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "agent.c"

#define RAM_BYTES 8192u

static const uint8_t *records, *records_end;
static uint8_t line[2 * MESSAGE_BYTES + 64];
static uint32_t line_length, line_read, ticks;
static int is_host_writing;
static jmp_buf finished;
static unsigned long n_steps_taken;

uint32_t port_ticks(void)
{
    return ticks++;
}

void port_write(uint8_t byte)
{
    if (is_host_writing) {
        line[line_length++] = byte;
    }
}

static void put_next_record_on_the_line(void)
{
    n_steps_taken += service.n_steps;
    service.n_steps = 0;
    if (records_end - records < 3) {
        longjmp(finished, 1);
    }
    uint8_t kind = records[0];
    const uint8_t *bytes = records + 3;
    uint32_t length = smaller(get_u16(records + 1), (uint32_t)(records_end - bytes));
    length = smaller(length, kind ? MESSAGE_BYTES : sizeof line);
    records = bytes + length;
    line_length = line_read = 0;
    is_host_writing = 1;
    if (kind) {
        frame sent = {kind, session.number, session.sequence + 1, bytes, length};
        frame_send(&sent);
    } else {
        line_length = (uint32_t)(put_bytes(line, bytes, length) - line);
    }
    is_host_writing = 0;
}

int port_read(void)
{
    while (line_read == line_length) {
        put_next_record_on_the_line();
    }
    return line[line_read++];
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static board_description board = {"fuzzed", 1000, 7, 0, RAM_BYTES / 4, 0, 0};
    board.ram = calloc(1, RAM_BYTES);
    memset(&service, 0, sizeof service);
    memset(&session, 0, sizeof session);
    records = data;
    records_end = data + size;
    line_length = line_read = 0;
    if (!setjmp(finished)) {
        agent_run(&board);
    }
    free(board.ram);
    return 0;
}

#ifdef WITH_MAIN
/* Run the inputs on the standard input, each after its 32-bit length. Print how many steps each made the runtime take. */
int main(void)
{
    uint32_t size;
    while (fread(&size, sizeof size, 1, stdin) == 1) {
        uint8_t *data = malloc(size + 1);
        if (fread(data, 1, size, stdin) != size) {
            return 1;
        }
        n_steps_taken = 0;
        LLVMFuzzerTestOneInput(data, size);
        printf("%lu\n", n_steps_taken);
        free(data);
    }
    return 0;
}
#endif
