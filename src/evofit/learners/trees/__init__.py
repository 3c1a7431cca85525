"""Boosted trees and forests. All are stored as plain arrays, and predict without their library."""
