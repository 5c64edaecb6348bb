#include "examples/trainer/options.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

#include "examples/trainer/support.h"

static const char usage[] =
    "usage: train LOCK TEXT [OPTIONS]\n"
    "Trains the model of a lock file on the bytes of a text, or on a file of tokens.\n"
    "  --token-bytes N    the width of the tokens, if the file has no header that says so\n"
    "  --steps N          the length of the schedule (1000)\n"
    "  --rate R           the highest learning rate (0.0006); a cosine takes it to a tenth\n"
    "  --warmup N         steps in which it first rises (a twentieth of all)\n"
    "  --batch N          which bundle, if the lock file has several batch sizes\n"
    "  --micro-batches N  for each step, as the bundle was built for (1)\n"
    "  --seed N           for the weights and the order of the text (0)\n"
    "  --report N         print the loss every N steps (10)\n"
    "  --save N           evaluate, and write the checkpoint, every N steps and at the end (1000)\n"
    "  --checkpoint FILE  where to write it\n"
    "  --resume           go on from that file, with its step and its seed\n"
    "  --stop N           end after step N, without shortening the schedule\n"
    "  --id-file FILE     for several ranks: a new file that all can see\n"
    "For Llama:\n"
    "  --end-token N      this token ends a document, and attention stays within each\n"
    "  --from FOLDER      start from the weights of a model that transformers saved\n"
    "  --to FOLDER        write a model that transformers loads, at each --save\n";

static long integer(const char *name, long least) {
    char *end;
    const long value = strtol(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > INT32_MAX)
        fail("--%s takes an integer from %ld to %d, not '%s'", name, least, INT32_MAX, optarg);
    return value;
}

static double rate(void) {
    char *end;
    const double value = strtod(optarg, &end);
    if (*end || !(value > 0 && value <= 1))
        fail("--rate takes a number above 0 and up to 1, not '%s'", optarg);
    return value;
}

Options options_read(int argc, char **argv) {
    static const struct option known[] = {
        {"steps", required_argument, NULL, 'n'},
        {"rate", required_argument, NULL, 'l'},
        {"warmup", required_argument, NULL, 'w'},
        {"batch", required_argument, NULL, 'b'},
        {"micro-batches", required_argument, NULL, 'm'},
        {"seed", required_argument, NULL, 'e'},
        {"report", required_argument, NULL, 'p'},
        {"save", required_argument, NULL, 's'},
        {"checkpoint", required_argument, NULL, 'c'},
        {"resume", no_argument, NULL, 'r'},
        {"stop", required_argument, NULL, 't'},
        {"id-file", required_argument, NULL, 'i'},
        {"token-bytes", required_argument, NULL, 'y'},
        {"end-token", required_argument, NULL, 'd'},
        {"from", required_argument, NULL, 'f'},
        {"to", required_argument, NULL, 'o'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    Options options = {.steps = 1000,
                       .warmup = -1,
                       .micro_batches = 1,
                       .report = 10,
                       .save = 1000,
                       .rate = 6e-4,
                       .end_token = -1};
    for (int letter, index = 0; (letter = getopt_long(argc, argv, "h", known, &index)) != -1;) {
        const char *name = known[index].name;
        switch (letter) {
        case 'n': options.steps = integer(name, 1); break;
        case 'l': options.rate = rate(); break;
        case 'w': options.warmup = integer(name, 0); break;
        case 'b': options.batch = integer(name, 1); break;
        case 'm': options.micro_batches = integer(name, 1); break;
        case 'e': options.seed = integer(name, 0); break;
        case 'p': options.report = integer(name, 1); break;
        case 's': options.save = integer(name, 1); break;
        case 'c': options.checkpoint = optarg; break;
        case 'r': options.resume = true; break;
        case 't': options.stop = integer(name, 1); break;
        case 'i': options.id_file = optarg; break;
        case 'y': options.token_bytes = integer(name, 1); break;
        case 'd': options.end_token = integer(name, 0); break;
        case 'f': options.from = optarg; break;
        case 'o': options.to = optarg; break;
        case 'h': fputs(usage, stdout); exit(0);
        default: fail("see --help");
        }
    }
    if (argc - optind != 2) fail("give a lock file and a text file; see --help");
    if (options.resume && !options.checkpoint) fail("--resume needs --checkpoint");
    if (options.token_bytes > 8) fail("--token-bytes counts bytes, such as 2 for uint16");
    options.lock = argv[optind];
    options.text = argv[optind + 1];
    if (options.warmup < 0) options.warmup = options.steps / 20;
    if (!options.stop || options.stop > options.steps) options.stop = options.steps;
    return options;
}
