from models import load, write_result

write_result(load(snakemake.config["model"]), int(snakemake.wildcards.index), snakemake.output[0])
