# A linear warm-up, and a tenth of the rate once two validations in a row bring no gain.
# To follow an average: _base_.param_scheduler[1].monitor = 'coco/swa_bbox_mAP'
# A hook with a `begin` must then sample before the first validation that the scheduler sees.
_base_ = './warmup_constant.py'

param_scheduler = [
    *_base_.param_scheduler,
    dict(type='ReduceOnPlateauLR', monitor='coco/bbox_mAP', rule='greater', factor=0.1, patience=1),
]
