"""``dpm check``: whether resizes and resumes alter a program's answer."""

import argparse


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the program and its arguments")


def check(options: argparse.Namespace) -> int:
    raise NotImplementedError
