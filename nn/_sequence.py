"""Exports of the recurrent layers, LookupTable, the criteria and the gradient checker."""

from nn.recurrent.layers import BGRU, BLSTM, GRU, LSTM, RNN, RNNReLU, RNNTanh

__all__ = ["BGRU", "BLSTM", "GRU", "LSTM", "RNN", "RNNReLU", "RNNTanh"]
