# Two jobs that succeed only if they run at the same time.
rule all:
    input: "met-0", "met-1"

rule probe:
    output: "met-{number}"
    resources: gpus=1, runtime=3
    shell:
        """
        echo "$SNAKEMAKE_GPU_NODE:${{ROCR_VISIBLE_DEVICES:-${{CUDA_VISIBLE_DEVICES:-}}}}" > here-{wildcards.number}
        for _ in $(seq 600); do
            ls > /dev/null
            if [ -e here-0 ] && [ -e here-1 ]; then cp here-{wildcards.number} {output}; exit; fi
            sleep 0.2
        done
        exit 1
        """
