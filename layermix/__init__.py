"""Hallucination detectors on a language model's hidden states."""

# Lazy, so that `layermix --help` does not wait for torch.
lazy from layermix.commands.adapt import adapt as adapt
lazy from layermix.commands.cache import cache as cache
lazy from layermix.commands.compare import compare as compare
lazy from layermix.commands.evaluate import evaluate as evaluate
lazy from layermix.commands.extract import extract as extract
lazy from layermix.commands.extract import load_data as load_data
lazy from layermix.commands.generate import generate as generate
lazy from layermix.commands.runs import runs as runs
lazy from layermix.commands.score import score as score
lazy from layermix.commands.serve import serve as serve
lazy from layermix.commands.study import study as study
lazy from layermix.commands.train import train as train
lazy from layermix.core.errors import InputError as InputError
lazy from layermix.core.rows import Row as Row
lazy from layermix.detection.detector import Detector as Detector
lazy from layermix.detection.target import Target as Target
lazy from layermix.llm.settings import LLMSettings as LLMSettings
lazy from layermix.llm.settings import ModelSettings as ModelSettings
lazy from layermix.sources.settings import DataSettings as DataSettings
