"""Stands in for Open3D's learning operators (`ml`) and its registration (`pipelines`, `t.pipelines`)."""
