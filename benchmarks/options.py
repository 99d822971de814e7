"""The arguments that the scripts share."""

import argparse
from pathlib import Path


def data_and_model(description, default_model=None):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="clean labelled images: class folders or an npz")
    parser.add_argument("--model", default=default_model, required=default_model is None)
    parser.add_argument("--weights", type=Path)
    return parser
