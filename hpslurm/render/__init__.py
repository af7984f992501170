"""From a job and the facts of a cluster to the text of an sbatch script. Nothing here touches the cluster."""
