# Commits each of $COUNT patches in /changes to /source, pushes them to $BRANCH at $URL, and prints the last commit.
set -eu
cd /source
export GIT_AUTHOR_NAME=Hutch GIT_AUTHOR_EMAIL=hutch@localhost GIT_COMMITTER_NAME=Hutch GIT_COMMITTER_EMAIL=hutch@localhost
for number in $(seq 0 $((COUNT - 1))); do
    patch=/changes/$number.patch
    [ -s "$patch" ] || continue
    GIT_AUTHOR_DATE="@$(cat "/changes/$number.time") +0000"
    export GIT_AUTHOR_DATE GIT_COMMITTER_DATE="$GIT_AUTHOR_DATE"
    git apply --whitespace=nowarn "$patch"
    git apply --numstat -z "$patch" | cut -z -f3- >/changes/paths
    git ls-files -z --stage | sed -zn 's/^160000[^\t]*\t\(.*\)/\1\//p' | tr '\0' '\n' >/changes/submodules
    if tr '\0' '\n' </changes/paths | awk 'FILENAME != "-" { tops[$0]; next }
            { for (top in tops) if (index($0, top) == 1) found = 1 } END { exit !found }' /changes/submodules -; then
        echo "fatal: changes inside a submodule are not allowed in a pushed branch" >&2
        exit 1
    fi
    # Only the patch's own paths: git may want to convert the line endings of others. Removals come first.
    git update-index --force-remove -z --stdin </changes/paths
    xargs -0 sh -c 'for path; do [ ! -f "$path" ] && [ ! -L "$path" ] || printf "%s\0" "$path"; done' sh </changes/paths |
        git update-index --add -z --stdin
    git commit --quiet --allow-empty --no-verify --file="/changes/$number.message"
done
git push --quiet -- "$URL" "HEAD:refs/heads/$BRANCH"
git rev-parse HEAD
