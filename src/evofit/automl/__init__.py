"""The AutoML engine. docs/architecture.md lists its modules in the order that a fit uses them.

A *candidate* is one learner with one configuration, fitted on every fold. A genome switches
learners on and configures them, and its loss is that of their stack.

Workers import `jobs`, which must load neither pandas nor scikit-learn until a learner needs them.
"""
