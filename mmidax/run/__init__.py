"""What any method's fit needs: settings files, the run folder, saved models and annotating."""
