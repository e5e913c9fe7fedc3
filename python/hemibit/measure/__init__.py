"""What compare, plan, roofline and bench share: the timer, the machine, and a model's quality and speed."""
