"""The default policy, which uses each helper only while it pays."""
