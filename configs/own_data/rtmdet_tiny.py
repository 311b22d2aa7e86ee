# RTMDet on COCO-format labels of your own, in a few minutes on a CPU. Copy it, set the classes, and
# train it with --average. data/mine needs images/, train.json, val.json and test.json.
_base_ = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'

root, classes = 'data/mine/', ('nine', 'ten', 'jack', 'queen', 'king', 'ace')
data = dict(data_root=root, data_prefix=dict(img='images/'), metainfo=dict(classes=classes))
train_dataloader = dict(batch_size=8, dataset=dict(ann_file='train.json', **data))
val_dataloader = dict(dataset=dict(ann_file='val.json', **data))
test_dataloader = dict(dataset=dict(ann_file='test.json', **data))
val_evaluator = dict(ann_file=root + 'val.json')
test_evaluator = dict(ann_file=root + 'test.json')
model = dict(bbox_head=dict(num_classes=len(classes)))

train_cfg = dict(max_epochs=20, val_interval=4, dynamic_intervals=None)
# The learning rate stays after its warm-up: the average takes the place of a decay.
param_scheduler = [dict(type='LinearLR', start_factor=0.01, end=1, convert_to_iter_based=True)]
optim_wrapper = dict(optimizer=dict(lr=0.016))
custom_hooks = []  # Drops MMEngine's EMA, which would hide the raw model.

# The rest shrinks the model and the pictures for a CPU. On a GPU, drop it, set `load_from` to a
# COCO checkpoint of RTMDet-tiny, and tune the learning rate anew in steps of two.
model['backbone'] = dict(widen_factor=0.125, init_cfg=None)
model['neck'] = dict(in_channels=[32, 64, 128], out_channels=32)
model['bbox_head'].update(in_channels=32, feat_channels=32)
model['test_cfg'] = dict(nms_pre=1000, score_thr=0.01, max_per_img=100)
read, resize = dict(type='LoadImageFromFile'), dict(type='Resize', scale=(128, 160))
labels, pack = dict(type='LoadAnnotations'), dict(type='PackDetInputs')
flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
train_dataloader['dataset']['pipeline'] = [read, labels, resize, flip, pack]
val_dataloader['dataset']['pipeline'] = [read, resize, labels, pack]
test_dataloader['dataset']['pipeline'] = [read, resize, labels, pack]
for loader in (train_dataloader, val_dataloader, test_dataloader):
    loader.update(num_workers=0, persistent_workers=False, pin_memory=False)
