"""The time of a default training, counted in the tokens that stock llama.cpp writes on that model meanwhile."""

from argparse import ArgumentParser
from itertools import islice

import ggsteer
from common import DEFAULT, print_row, seconds
from generation import TOKENS, stock

SENTENCES = "Talk like a pirate.", "Always answer in French."


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT)
    model = ggsteer.load(parser.parse_args().model)
    written = stock(model, None)
    next(written)  # loads it

    def token_seconds() -> float:
        return seconds(lambda: list(islice(written, 2 * TOKENS))) / (2 * TOKENS)

    for sentence in SENTENCES:
        before, training = token_seconds(), seconds(lambda sentence=sentence: ggsteer.train(model, sentence))
        each = (before + token_seconds()) / 2
        print_row(sentence, f"{training:.0f} s", f"{1 / each:.1f} tokens/s", f"{training / each:,.0f} tokens")


if __name__ == "__main__":
    main()
