"""Tiny models of real architectures, with their data."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ['[PAD]', '[MASK]', '[UNK]', '[EOS]', *'abcdefghijkl']
_SIZES = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, '[UNK]'))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(pad_token='[PAD]', mask_token='[MASK]', unk_token='[UNK]', eos_token='[EOS]')
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def gpt2():
    """Its head is tied, and is left out of its files."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=16, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    config = transformers.GPT2Config(**sizes, bos_token_id=3, eos_token_id=3, pad_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def bert(kind=transformers.BertForMaskedLM):
    torch.manual_seed(0)
    return kind(transformers.BertConfig(vocab_size=16, max_position_embeddings=16, **_SIZES))


def vit():
    """Its files have other keys than it has."""
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=4, patch_size=2, **_SIZES)
    return transformers.ViTForImageClassification(config)


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    return transformers.ResNetForImageClassification(config)


def rows_for(model):
    stream = torch.Generator().manual_seed(0)
    if model.main_input_name == 'pixel_values':
        images = torch.randn(48, 3, 4, 4, generator=stream)
        return [dict(pixel_values=each, labels=int(each.sum() > 0)) for each in images]
    texts = torch.randint(4, 10, (48, 8), generator=stream)
    return [dict(input_ids=each, labels=each) for each in texts]


def sentence_model(folder):
    """Its pooling and its last layer are saved in subfolders."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    for part in (bert(transformers.BertModel), tokenizer()):
        part.save_pretrained(folder)
    parts = [modules.Transformer(str(folder)), modules.Pooling(8), modules.Dense(8, 4)]
    return SentenceTransformer(modules=parts, device='cpu')
