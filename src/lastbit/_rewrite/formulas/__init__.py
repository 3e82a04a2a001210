"""The search for a better form of one elementwise formula. It knows nothing of source code.

Its outline is that of Herbie (Panchekha, Sanchez-Stern, Wilcox and Tatlock, 2015): sample points,
rewrite, keep the forms that are best somewhere, and branch between them.
"""
