#!/bin/bash
#SBATCH --nodes=8
#SBATCH --gpus-per-node=8

SIZE=${SIZE:-large}
if [ "$SIZE" = small ]; then
    LAYERS=12; HIDDEN=768
elif [[ $SIZE == l* ]]; then
    LAYERS=32; HIDDEN=4096
else
    echo "unknown size"; exit 1
fi
PP=8

MODEL=(
    --num-layers $LAYERS        # from the table above
    --hidden-size $HIDDEN
    --ffn-hidden-size $((HIDDEN * 7 / 2))
    --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --vocab-size 128256
    --swiglu --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --untie-embeddings-and-output-weights
)
# MODEL=(--num-layers 2)
JOB="--seq-length 8192 --micro-batch-size 1 --global-batch-size $((32 * PP)) \
    --pipeline-model-parallel-size $PP --use-distributed-optimizer --bf16"
JOB+=" --hidden-dropout 0 --attention-dropout 0"

srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 pretrain_gpt.py "${MODEL[@]}" $JOB
