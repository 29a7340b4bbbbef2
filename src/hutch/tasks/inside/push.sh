# Commits each of $COUNT patches in /changes to /source, pushes them to $BRANCH at $URL, and prints the last commit.
set -eu
cd /source
export GIT_AUTHOR_NAME=Hutch GIT_AUTHOR_EMAIL=hutch@localhost GIT_COMMITTER_NAME=Hutch GIT_COMMITTER_EMAIL=hutch@localhost
commit() {
    git add --all
    git diff --cached --quiet || git commit --quiet --no-verify "$@"
}
for number in $(seq 0 $((COUNT - 1))); do
    GIT_AUTHOR_DATE="@$(cat "/changes/$number.time") +0000"
    export GIT_AUTHOR_DATE GIT_COMMITTER_DATE="$GIT_AUTHOR_DATE"
    git apply --allow-empty --whitespace=nowarn "/changes/$number.patch"
    commit --file="/changes/$number.message"
done
if [ -n "$(git status --porcelain)" ]; then
    echo "fatal: changes inside a submodule are not allowed in a pushed branch" >&2
    exit 1
fi
git push --quiet -- "$URL" "HEAD:refs/heads/$BRANCH"
git rev-parse HEAD
